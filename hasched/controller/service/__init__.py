"""What requests do, without HTTP."""
