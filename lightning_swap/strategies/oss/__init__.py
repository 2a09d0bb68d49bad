"""`sharding="oss"`. Importing these modules needs fairscale."""
