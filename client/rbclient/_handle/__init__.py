"""What each call does, eagerly. Compiled calls come here too, through the ops."""
