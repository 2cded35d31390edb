#include "base/sizes.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

// A host program's locale may have a decimal comma. Returns this thread's, for restore_locale.
static locale_t use_c_locale(void) {
  const locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
  return plain ? uselocale(plain) : NULL;
}

static void restore_locale(locale_t host) {
  if (host) freelocale(uselocale(host));
}

zl_text zl_size_text(int64_t bytes) {
  static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  double value = (double)bytes;
  int unit = 0;
  for (; value >= 1024 && unit + 1 < ZL_COUNT(units); unit++) value /= 1024;
  zl_text text;
  const locale_t host = use_c_locale();
  snprintf(text.chars, sizeof text.chars, "%.4g %s", value, units[unit]);
  restore_locale(host);
  return text;
}

// Bytes in one `unit`, or NaN.
static double unit_bytes(const char *unit) {
  static const char prefixes[] = "KMGT";
  if (!*unit || !strcasecmp(unit, "B")) return 1;
  const char *prefix = strchr(prefixes, toupper((unsigned char)*unit));
  if (!prefix) return NAN;
  const double power = (double)(prefix - prefixes + 1);
  if (!unit[1] || !strcasecmp(unit + 1, "iB")) return pow(1024, power);
  return strcasecmp(unit + 1, "B") ? NAN : pow(1000, power);
}

zl_status zl_size_parse(const char *text, int64_t *bytes) {
  char *unit = NULL;
  const locale_t host = use_c_locale();
  const double number = strtod(text, &unit);
  const double value = number * unit_bytes(unit + strspn(unit, " "));
  restore_locale(host);
  if (unit == text || !(value >= 0 && value <= (double)ZL_MAX_SIZE)) {
    return zl_fail(ZL_INVALID, "'%s' is not a size; write bytes, or a size such as 1.5GiB", text);
  }
  *bytes = (int64_t)value;
  return ZL_OK;
}
