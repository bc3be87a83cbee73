#pragma once

#include <cstdlib>
#include <new>
#include <utility>

#include "core/base.h"

namespace cpseg::cpu {

// A growable array of trivially copyable values. Unlike std::vector, it leaves new elements uninitialized,
// allows appending through a raw pointer, and can transfer its memory to a tensor.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size) { resize(size); }
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~Buffer() { std::free(data_); }

  // Reserves capacity for `count` more elements and returns end(). Write there, then call set_end().
  T* reserve_additional(int64_t count) {
    if (size_ + count > capacity_) grow(size_ + count);
    return end();
  }
  void set_end(const T* end) { size_ = end - data_; }

  T* resize(int64_t size) {
    if (size > capacity_) grow(size);
    size_ = size;
    return data_;
  }
  void push_back(const T& value) {
    *reserve_additional(1) = value;
    ++size_;
  }
  void clear() { size_ = 0; }

  int64_t size() const { return size_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  __attribute__((noinline)) void grow(int64_t min_capacity) {
    const int64_t capacity = maximum(min_capacity, 2 * capacity_);
    void* data = std::realloc(static_cast<void*>(data_), capacity * sizeof(T));
    if (!data) throw std::bad_alloc();
    data_ = static_cast<T*>(data);
    capacity_ = capacity;
  }

  T* data_ = nullptr;
  int64_t size_ = 0, capacity_ = 0;
};

}  // namespace cpseg::cpu
