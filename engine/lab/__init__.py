"""The crash lab: loops over "run a Case, get an Outcome", with chat's guards off."""
