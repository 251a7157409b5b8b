{{- /*
Refuses classes whose claims would stay pending or fail to mount, and renders nothing.
Each named check takes a list that starts with the value's name, for the message.
*/}}

{{- /* Takes (list NAME VALUE CHOICES). */}}
{{- define "bowline.check.choice" }}
  {{- if not (has (index . 1 | trim | lower) (index . 2)) }}
    {{- fail (printf "%s: %q is unknown; write one of %s" (first .) (index . 1) (index . 2 | join ", ")) }}
  {{- end }}
{{- end }}

{{- /* As src/node/spec/limits.rs. Takes (list NAME VALUE), and prints the limit unless there is none. */}}
{{- define "bowline.check.limit" }}
  {{- $text := index . 1 }}
  {{- if not (has (lower $text) (list "max" "none" "unlimited")) }}
    {{- include "bowline.check.size" . }}
    {{- with include "bowline.bytes" $text | float64 }}
      {{- $isIops := hasSuffix "Iops" (first $) }}
      {{- if and $isIops (or (lt . 10.0) (gt . 2147483647.0)) }}
        {{- fail (printf "%s: %q is not from 10 to 2147483647; 0 is no limit" (first $) $text) }}
      {{- else if and (not $isIops) (lt . 65536.0) }}
        {{- fail (printf "%s: %q is below 64Ki; write a unit, as in 100Mi, or 0 for no limit" (first $) $text) }}
      {{- end }}
      {{- . }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* As src/block/mount_options.rs. Takes (list NAME OPTIONS HAS_WRITE_LIMIT). Others are the kernel's to judge. */}}
{{- define "bowline.check.mountOptions" }}
  {{- $name := first . }}
  {{- $hasWriteLimit := index . 2 }}
  {{- range index . 1 }}
    {{- if not (regexMatch `^([^"]|"[^"]*")*$` .) }}
      {{- fail (printf "%s: %q has a quote that is never closed" $name .) }}
    {{- end }}
    {{- range regexFindAll `([^,"]|"[^"]*")+` . -1 }}
      {{- $option := splitn "=" 2 . }}
      {{- $key := $option._0 | trim | lower }}
      {{- $value := index $option "_1" | trim }}
      {{- if gt (max (len $key) (len $value)) 255 }}
        {{- fail (printf "%s: %q is too long; the kernel takes at most 255 bytes" $name .) }}
      {{- else if regexMatch `^(source|device|logdev|rtdev|journal_dev|journal_path|subvol|subvolid|r?bind|move|remount|loop)$` $key }}
        {{- fail (printf "%s: %q is not allowed, because the driver decides what to mount and how; leave it out" $name .) }}
      {{- else if and $hasWriteLimit (eq $key "data") (eq ($value | replace `"` "" | lower) "journal") }}
        {{- fail (printf "%s: data=journal cannot go with writeIops or writeBytesPerSecond; leave out one or the other" $name) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* As src/block/mkfs_options.rs. Takes (list NAME TEXT FILESYSTEM). Whatever passes is mkfs's to judge. */}}
{{- define "bowline.check.mkfsOptions" }}
  {{- $name := first . }}
  {{- $text := index . 1 }}
  {{- $filesystem := index . 2 }}
  {{- $flags := get (dict
    "xfs" "-b -d -i -l -L -m -n"
    "ext4" "-b -e -E -G -i -I -J -L -m -N -O"
    "btrfs" "-d -L -m -n -O -R --checksum --csum --data --features --label --metadata --nodesize") $filesystem }}
  {{- /* Each pattern is matched against "FILESYSTEM FLAG SETTING". */}}
  {{- $objections := dict
    `/` "it names a file outside the volume"
    `^(xfs \S+ (name|file|logdev|internal)|ext4 \S+ (device|journal_dev))(=|$)` "a volume cannot use another device"
    `^(xfs -d (size|sectsize)|ext4 -E offset)(=|$)` "the claim and sectorSize decide that"
    `^ext4 -E discard(=|$)` "it would give a thick volume's space away"
    `^ext4 -E resize(=|$)` "only the meta_bg layout is safe to grow"
    `^ext4 -O ([-+^]*(none|clear)|(\+[-+^]*)?(resize_inode|bigalloc|sparse_super2|journal_dev)|[-^][-+^]*(meta_bg|has_journal))(=|$)`
      "only the journalled meta_bg layout is safe to grow" }}
  {{- /* A shell's comment, or one of its words. */}}
  {{- $wordPattern := `(?s)#[^\n]*|([^\s'"\\]|\\.|'[^']*'|"([^"\\]|\\.)*")+` }}
  {{- if gt (len $text) 1024 }}
    {{- fail (printf "%s is too long; the limit is 1024 bytes" $name) }}
  {{- else if regexReplaceAll $wordPattern $text "" | trim }}
    {{- fail (printf "%s: %q has a quote that is never closed" $name $text) }}
  {{- end }}

  {{- $flag := "" }}
  {{- range regexFindAll $wordPattern $text -1 }}
    {{- $word := regexReplaceAll `['"\\]` . "" }}
    {{- $isValue := not (empty $flag) }}
    {{- if hasPrefix "#" . }}
      {{- $isValue = false }}
    {{- else if not (or $flag (has $word (list "-f" "-F" "-q" "-K"))) }}
      {{- $flag = regexFind (printf "^(%s)" (replace " " "|" $flags)) $word }}
      {{- if not $flag }}
        {{- fail (printf "%s: %q is not allowed for %s; use %s, or set csi.storage.k8s.io/fstype" $name $word $filesystem $flags) }}
      {{- end }}
      {{- $isValue = ne $word $flag }}
      {{- $word = regexReplaceAll `^(--[a-z]+=*|-.)` $word "" }}
    {{- end }}
    {{- if $isValue }}
      {{- range $setting := ternary list (regexSplit `[,\s]` $word -1) (has $flag (list "-L" "--label")) }}
        {{- range $pattern, $reason := $objections }}
          {{- if regexMatch $pattern (printf "%s %s %s" $filesystem $flag (lower $setting)) }}
            {{- fail (printf "%s: leave out \"%s %s\": %s" $name $flag $setting $reason) }}
          {{- end }}
        {{- end }}
        {{- if and (eq $filesystem "ext4") (eq $flag "-b") (ne $setting "4096") }}
          {{- fail (printf "%s: leave out \"-b %s\": only 4096-byte blocks are safe to grow" $name $setting) }}
        {{- end }}
      {{- end }}
      {{- $flag = "" }}
    {{- end }}
  {{- end }}
  {{- with $flag }}
    {{- fail (printf "%s: %s needs a value" $name .) }}
  {{- end }}
{{- end }}

{{- /* The provisioner's keys, which it reads exactly as they are written. Takes (list NAME KEY PARAMETERS). */}}
{{- define "bowline.check.provisionerKey" }}
  {{- $name := first . }}
  {{- $key := index . 1 }}
  {{- $calls := "provisioner|controller-publish|controller-expand|controller-modify|node-stage|node-publish|node-expand" }}
  {{- if regexMatch (printf `^csi\.storage\.k8s\.io/((%s)-)?secret-name(space)?$` $calls) $key }}
    {{- $stem := trimSuffix "space" $key }}
    {{- if not (and (get (index . 2) $stem) (get (index . 2) (print $stem "space"))) }}
      {{- fail (printf "%s: give both %s and %sspace" $name $stem $stem) }}
    {{- end }}
  {{- else if ne $key "csi.storage.k8s.io/fstype" }}
    {{- fail (printf "%s: the provisioner does not know %q; after csi.storage.k8s.io/ write, in lower case, fstype or [CALL-]secret-name[space], where CALL is one of %s" $name $key (replace "|" ", " $calls)) }}
  {{- end }}
{{- end }}

{{- $pools := list }}
{{- range append (values (.Values.nodeSets | default dict)) (dict "pools" .Values.pools) }}
  {{- range $name, $pool := .pools }}
    {{- if $pool }}
      {{- $pools = append $pools $name | uniq | sortAlpha }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if not $pools }}
  {{- fail "pools: there is none, so no node plugin would run; set pools.default.path, or give a node set a pool" }}
{{- end }}

{{- /* As src/node/spec/parameters.rs. */}}
{{- $choices := dict
  "provisioning" (list "thick" "thin")
  "mobility" (list "pinned" "follow")
  "sectorSize" (list "512" "4096")
  "encrypted" (list "true" "false") }}
{{- $limits := list "readIops" "writeIops" "readBytesPerSecond" "writeBytesPerSecond" }}
{{- $known := concat (list "pool" "mkfsOptions") (keys $choices) $limits | sortAlpha }}
{{- $spellings := dict }}
{{- range $known }}
  {{- $_ := set $spellings (lower .) . }}
{{- end }}

{{- range $className, $class := include "bowline.classes" . | fromJson }}
  {{- $name := printf "storageClasses.%s.parameters" $className }}

  {{- /* The driver's own parameters, trimmed and under their usual spellings. */}}
  {{- $own := dict }}
  {{- range $written, $value := $class.parameters }}
    {{- $folded := $written | trim | lower }}
    {{- $key := get $spellings $folded }}
    {{- if hasPrefix "csi.storage.k8s.io/" $folded }}
      {{- include "bowline.check.provisionerKey" (list $name $written $class.parameters) }}
    {{- else if eq $folded "fstype" }}
      {{- fail (printf "%s: for %q write csi.storage.k8s.io/fstype" $name $written) }}
    {{- else if eq $folded "csi" }}
      {{- fail (printf `%s: "csi" is unknown; with --set, escape a key's dots, as in csi\.storage\.k8s\.io/fstype` $name) }}
    {{- else if $key }}
      {{- if and (hasKey $own $key) (ne (get $own $key | lower) ($value | trim | lower)) }}
        {{- fail (printf "%s: %s is given twice, with different values; keep one" $name $key) }}
      {{- end }}
      {{- $_ := set $own $key (trim $value) }}
    {{- else if not (hasPrefix "storage.kubernetes.io/" $folded) }}
      {{- fail (printf "%s: %q is unknown; write one of %s, csi.storage.k8s.io/fstype" $name $written (join ", " $known)) }}
    {{- end }}
  {{- end }}

  {{- $hasWriteLimit := false }}
  {{- range $key, $value := $own }}
    {{- if hasKey $choices $key }}
      {{- include "bowline.check.choice" (list (print $name "." $key) $value (get $choices $key)) }}
    {{- else if has $key $limits }}
      {{- $limit := include "bowline.check.limit" (list (print $name "." $key) $value) }}
      {{- if and $limit (hasPrefix "write" $key) }}
        {{- $hasWriteLimit = true }}
      {{- end }}
    {{- end }}
  {{- end }}

  {{- $filesystem := get $class.parameters "csi.storage.k8s.io/fstype" | trim | default "xfs" }}
  {{- include "bowline.check.choice" (list (print $name ".csi.storage.k8s.io/fstype") $filesystem (list "xfs" "ext4" "btrfs")) }}
  {{- include "bowline.check.mkfsOptions" (list (print $name ".mkfsOptions") (get $own "mkfsOptions") (lower $filesystem)) }}
  {{- include "bowline.check.mountOptions" (list (printf "storageClasses.%s.mountOptions" $className) $class.mountOptions $hasWriteLimit) }}

  {{- $pool := dig "pool" "default" $own }}
  {{- if not (has (lower $pool) $pools) }}
    {{- fail (printf "%s.pool: no node has the pool %q; write one of %s, or set the class to null" $name $pool (join ", " $pools)) }}
  {{- end }}
  {{- if and (eq (get $own "mobility" | lower) "follow") (not $.Values.mobility.enabled) }}
    {{- fail (printf "%s.mobility: follow needs mobility.enabled: true" $name) }}
  {{- end }}
  {{- $secret := or (get $class.parameters "csi.storage.k8s.io/node-stage-secret-name") (get $class.parameters "csi.storage.k8s.io/secret-name") }}
  {{- if and (eq (get $own "encrypted" | lower) "true") (not $secret) }}
    {{- fail (printf "%s.encrypted needs a passphrase; name its Secret with csi.storage.k8s.io/node-stage-secret-name and -namespace" $name) }}
  {{- end }}
{{- end }}
