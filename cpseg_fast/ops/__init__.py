"""One module for each op: its documentation, validation, output allocation, dispatch and autograd."""
