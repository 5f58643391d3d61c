"""The comparison of two guards' final decisions on the same images, from those images or from the guards' memories."""
