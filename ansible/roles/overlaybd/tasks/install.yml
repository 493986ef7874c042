---
- name: Take the checksum from GitHub where the inventory pins none
  when: overlaybd_sha256 == '' and ramet_artifacts_dir == ''
  block:
    - name: Ask for the release's description
      ansible.builtin.uri:
        url: "{{ overlaybd_release_api }}"
        timeout: 120
      register: overlaybd_release

    - name: Note the package's digest
      ansible.builtin.set_fact:
        overlaybd_published_sha256: >-
          {{ overlaybd_release.json.assets | selectattr('name', '==', overlaybd_package)
             | map(attribute='digest', default='') | select | join | replace('sha256:', '') }}

    - name: Refuse a package that cannot be verified
      ansible.builtin.fail:
        msg: >-
          {{ overlaybd_release_api }} has no digest for {{ overlaybd_package }}. Set overlaybd_sha256, or set
          overlaybd_package to one of {{ overlaybd_release.json.assets | map(attribute='name') | join(', ') }}.
      when: overlaybd_published_sha256 == ''

- name: Get the package
  ansible.builtin.include_role:
    name: artifact
  vars:
    artifact_name: "{{ overlaybd_package }}"
    artifact_release_url: "{{ overlaybd_release_url }}"
    artifact_sha256: "{{ overlaybd_sha256 or overlaybd_published_sha256 | default('') }}"

# Its dependencies come from lists that may be missing or stale, and apt does not update them for a .deb.
- name: Update the package lists
  ansible.builtin.apt:
    update_cache: true
    cache_valid_time: 3600
    lock_timeout: 600

- name: Install the package
  ansible.builtin.apt:
    deb: /var/cache/ramet-onboarding/{{ overlaybd_package }}
    install_recommends: false
    allow_downgrade: true
    lock_timeout: 600
