"""The routed experts of a mixture, with dispatch and combine behind their GEMMs."""
