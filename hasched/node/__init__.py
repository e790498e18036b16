"""What every daemon needs: settings, a data folder, logs, an event loop and certificates."""
