"""What it costs to use the ops: a call, a compiled region, an import and a first call."""
