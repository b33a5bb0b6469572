/* Every pointer is to 16 bytes that are aligned to 16. */

void ripstop_long_double_set_one(long double *out) { *out = 1; }

void ripstop_long_double_add(long double *left, const long double *right) { *left += *right; }

void ripstop_long_double_subtract(long double *left, const long double *right) { *left -= *right; }

void ripstop_long_double_multiply(long double *left, const long double *right) { *left *= *right; }

/* 2 means that they have no order. */
int ripstop_long_double_compare(const long double *left, const long double *right) {
    return *left == *right ? 0 : *left < *right ? -1 : *left > *right ? 1 : 2;
}
