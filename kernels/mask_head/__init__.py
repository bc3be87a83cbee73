"""Forward and backward passes of CondInst's dynamic mask head."""
