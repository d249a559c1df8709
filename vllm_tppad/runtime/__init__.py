"""All of the plugin's code that runs for each token. Each piece runs only in the layers that need it."""
