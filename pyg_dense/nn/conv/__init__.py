"""The ``MessagePassing`` layers."""
