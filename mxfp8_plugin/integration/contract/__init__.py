"""What the plugin needs of SGLang, and whether the installed version provides it."""
