"""The Python API, which the commands and the recipes call. Users access its names as `fungiclef.NAME`."""
