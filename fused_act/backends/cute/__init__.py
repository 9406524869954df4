"""The CuTe back end. Only ``tiles`` is imported before the first call that needs the DSL."""
