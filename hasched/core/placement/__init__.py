"""Where one job fits."""
