"""GLM-5.3-Flash: KDA beside latent attention over pooled keys, in hyper-connections."""
