
/* The firmware's options must suit the object. Define NNOPT_NO_CHECKS if you know that they do. */
#if !defined(@family@) || !defined(__GNUC__) || defined(NNOPT_NO_CHECKS)
@branches@#endif
