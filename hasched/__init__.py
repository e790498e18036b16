"""hasched, a highly available batch scheduler."""
