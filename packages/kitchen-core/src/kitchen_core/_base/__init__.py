"""What every layer uses: errors, argument checks, dtypes, settings, and torch's private calls."""
