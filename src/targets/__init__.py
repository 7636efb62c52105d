"""The targets, and their code generators: object code, C libraries, PTX and OpenCL C."""
