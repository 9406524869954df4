"""The private APIs of PyTorch, CPython and Hugging Face's libraries, in one file each."""
