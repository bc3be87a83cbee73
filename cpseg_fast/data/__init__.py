"""Dataset readers, image decoding, augmentation and batch loading."""
