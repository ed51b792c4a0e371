"""From counted instructions to modelled speed."""
