"""The alternative to the plugin: a checkpoint that is padded with zeros."""
