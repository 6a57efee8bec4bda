"""How each fix is switched on, switched off and read back inside the job."""
