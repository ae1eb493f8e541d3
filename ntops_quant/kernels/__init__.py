"""NineToothed arrangement/application pairs, and the device functions that they share."""
