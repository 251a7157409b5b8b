{{/* These read sizes and times as the driver does. Each prints a number, or nothing if the driver could not read it. */}}

{{/* The bytes in a size, as src/quantity.rs reads it. */}}
{{- define "bowline.bytes" -}}
{{- $text := include "bowline.text" . | trim }}
{{- $number := regexFind `^[0-9.]*` $text }}
{{- $unit := trimPrefix $number $text | trim }}
{{- $scales := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "p" 1e15 "e" 1e18
  "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 "pi" 1125899906842624 "ei" 1152921504606846976 }}
{{- $scale := get $scales (lower $unit | trimSuffix "b") | float64 }}
{{- $shape := ternary `^[0-9]+\.?$` `^([0-9]+\.?|[0-9]*\.[0-9]{1,18})$` (eq $scale 1.0) }}
{{- if and $scale (ne $unit "m") (regexMatch $shape $number) }}
  {{- $bytes := mulf $number $scale | ceil }}
  {{- /* A float cannot tell the largest size from the next one up. */}}
  {{- if or (lt $bytes 9223372036854775808.0) (eq $text "9223372036854775807") }}
    {{- toJson $bytes }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The seconds in a time such as "1h 30min", as the humantime crate reads it once it is in lower case. */}}
{{- define "bowline.seconds" -}}
{{- $units := dict }}
{{- range $names, $seconds := dict
  "nanos nsec ns" 1e-9
  "usec us µs" 1e-6
  "millis msec ms" 1e-3
  "seconds second secs sec s" 1.0
  "minutes minute mins min m" 60.0
  "hours hour hrs hr h" 3600.0
  "days day d" 86400.0
  "weeks week wks wk w" 604800.0
  "months month" 2630016.0
  "years year yrs yr y" 31557600.0 }}
  {{- range splitList " " $names }}
    {{- $_ := set $units . $seconds }}
  {{- end }}
{{- end }}
{{- $text := include "bowline.text" . | trim | lower }}
{{- $part := `[0-9][0-9\s]*(\.\s*[0-9][0-9\s]*)?[a-zµ]+\s*` }}
{{- $isReadable := regexMatch (printf "^(%s)+$" $part) $text }}
{{- $total := 0.0 }}
{{- range regexFindAll $part $text -1 }}
  {{- $unit := get $units (regexFind `[a-zµ]+` .) | float64 }}
  {{- $number := regexReplaceAll `[^0-9.]` . "" }}
  {{- /* A fraction must come to whole seconds from hours up, and to whole nanoseconds below. */}}
  {{- $steps := mulf $number $unit (ternary 1 1e9 (ge $unit 3600.0)) }}
  {{- if or (not $unit) (ne $steps (floor $steps)) (and (eq $unit 1e-9) (contains "." $number)) }}
    {{- $isReadable = false }}
  {{- end }}
  {{- $total = addf $total (mulf $number $unit) }}
{{- end }}
{{- if $isReadable }}
  {{- toJson $total }}
{{- end }}
{{- end }}
