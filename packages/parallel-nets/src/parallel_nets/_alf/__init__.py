"""ALF's layers and networks. Each parallel form is an `Ensemble` of the single form."""
