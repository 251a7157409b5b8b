{{- range $name, $class := include "bowline.classes" . | fromJson }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ $name | quote }}
  labels: {{- include "bowline.labels" $ | nindent 4 }}
  annotations:
    storageclass.kubernetes.io/is-default-class: {{ $class.default | default false | quote }}
provisioner: bowline.csi
allowVolumeExpansion: true
reclaimPolicy: {{ $class.reclaimPolicy | default "Delete" }}
volumeBindingMode: {{ $class.volumeBindingMode | default "WaitForFirstConsumer" }}
{{- with $class.mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- with $class.parameters }}
parameters:
  {{- range $key, $value := . }}
  {{ $key | quote }}: {{ $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
