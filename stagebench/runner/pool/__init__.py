"""The worker processes of this machine, which train a study's runs and call its scripts."""
