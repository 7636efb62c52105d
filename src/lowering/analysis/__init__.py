"""Questions about kernels that every target asks: dataflow, contractions and regions."""
