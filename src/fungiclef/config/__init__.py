"""The config schema, and the loading of YAML files and command-line overrides."""
