"""Image transforms and latent samplers for training with synthetic inliers and outliers."""
