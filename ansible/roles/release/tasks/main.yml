---
- name: Read the release's checksums, once
  ansible.builtin.set_fact:
    release_sums: "{{ lookup('file', release_dist ~ '/SHA256SUMS').splitlines() }}"

- name: Look for the release's parts
  ansible.builtin.stat:
    path: "{{ item.directory }}"
    get_checksum: false
  loop:
    - {part: images, directory: "{{ release_images }}"}
    - {part: wheels, directory: "{{ release_directory }}/wheels"}
  loop_control:
    label: "{{ item.directory }}"
  register: release_found
  changed_when: ansible_check_mode and not release_found.stat.exists

- name: Deliver the missing parts
  ansible.builtin.include_tasks: deliver.yml
  loop: "{{ release_found.results | rejectattr('stat.exists') | map(attribute='item') }}"
  loop_control:
    loop_var: release_missing
    label: "{{ release_missing.part }}"
  when: not ansible_check_mode

# A virtual environment cannot be renamed into place, so a file written last says that it is whole.
- name: Install the wheels into a virtual environment
  ansible.builtin.shell:
    cmd: |
      set -eu
      umask 022
      cd {{ release_directory | quote }}
      # A run that was cut off may have left this very script running.
      exec 9<. && flock 9
      test ! -e installed || exit 0
      python3 -m venv --clear --without-pip venv
      python3 -m pip --isolated --python venv/bin/python install --quiet --no-index --no-compile \
          --no-cache-dir --find-links wheels ramet
      # The services may not write here, and would compile at every start.
      venv/bin/python -m compileall -qq -j 0 venv/lib || true
      venv/bin/ramet --help >/dev/null
      sync --file-system .
      touch installed
    creates: "{{ release_directory }}/installed"

- name: Make it the current release
  ansible.builtin.file:
    src: "{{ release_directory }}"
    dest: /opt/ramet/current
    state: link
    follow: false
    force: "{{ ansible_check_mode }}"

- name: Put `ramet` on the PATH
  ansible.builtin.template:
    src: ramet.sh.j2
    dest: /usr/local/bin/ramet
    owner: root
    group: root
    mode: "0755"

# It is made on the host and never read back, so no verbosity can show it.
- name: Generate the secret between the control plane and the host agent
  ansible.builtin.shell:
    cmd: |
      set -eu
      umask 077
      mkdir -p /etc/ramet
      python3 -c 'import secrets; print(secrets.token_urlsafe(32))' >{{ ramet_token_file }}.partial
      sync {{ ramet_token_file }}.partial
      mv {{ ramet_token_file }}.partial {{ ramet_token_file }}
    creates: "{{ ramet_token_file }}"
