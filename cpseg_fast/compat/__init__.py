"""Drop-in replacements for functions of other libraries, with the same arguments and return values."""
