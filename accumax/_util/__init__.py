"""What every feature shares: checks, dtypes, trees, meshes, averages and the hints to the compiler."""
