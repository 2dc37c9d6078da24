"""Development tools. They are not installed with the plugin."""
