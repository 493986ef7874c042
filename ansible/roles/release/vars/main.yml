---
release_dist: "{{ ramet_dist_dir }}/{{ ramet_arch }}"
# A wheel keeps its version from one build to the next, so directories are named after their contents.
release_wheel_sums: "{{ release_sums | select('search', '  wheels/') }}"
release_image_sums: >-
  {{ release_sums | select('search', '  images/') | reject('search', '  images/base[.](?!' ~ ramet_disks ~ '$)') }}
release_version: "{{ release_wheel_sums | join | regex_findall('wheels/ramet-([^-]+)-') | first }}"
release_directory: /opt/ramet/releases/{{ release_version }}-{{ (release_wheel_sums | join | hash('sha256'))[:12] }}
release_images: /opt/ramet/images/{{ (release_image_sums | join | hash('sha256'))[:12] }}
