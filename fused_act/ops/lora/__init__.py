"""An MLP whose projections have low-rank terms."""
