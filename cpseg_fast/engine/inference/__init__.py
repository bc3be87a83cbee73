"""The stages of prediction: loading, batching and the result type."""
