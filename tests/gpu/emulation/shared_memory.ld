/* Gathers the static variables of functions in cpseg::cuda, which are its __shared__ variables. */
SECTIONS {
  .shared_memory : {
    HIDDEN(shared_memory_begin = .);
    *(.bss._ZZN5cpseg4cuda*)
    HIDDEN(shared_memory_end = .);
  }
} INSERT AFTER .bss;
