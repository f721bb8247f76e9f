"""The data that studies train and test on."""
