"""Every use of PyTorch's private API, so that a new release has one place to break."""
