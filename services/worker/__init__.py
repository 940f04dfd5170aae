"""The program that answers tasks for one site or several."""
