---
artifact_directory: /var/cache/ramet-onboarding
artifact_local: "{{ ramet_artifacts_dir }}/{{ artifact_name }}"
artifact_url: "{{ artifact_release_url }}/{{ artifact_name }}"
