#!/usr/bin/env bash
# Downloads the Apache Kafka broker for the tests from Maven Central into .tools/kafka.
set -euo pipefail
cd "$(dirname "$0")/.."
output_directory=$PWD/.tools/kafka

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

install_hint="Install both (apt-get install default-jre-headless maven, or brew install maven) and retry."
java_version=$(java --version 2>/dev/null | sed -nE '1s/^[a-z]+ ([0-9]+).*/\1/p' || true)
[ "${java_version:-0}" -ge 17 ] ||
  fail "the tests run Apache Kafka, which requires Java 17 or later, and Maven to download it. $install_hint"
command -v mvn >/dev/null ||
  fail "the tests run Apache Kafka, which requires Java, and Maven (mvn) to download it. $install_hint"

echo "Downloading Apache Kafka into .tools/kafka"
rm -rf "$output_directory"
mvn --batch-mode --quiet --file tests/support/kafka-pom.xml dependency:copy-dependencies \
  -DincludeScope=runtime -DoutputDirectory="$output_directory/libs" ||
  fail "Maven could not download the dependencies of tests/support/kafka-pom.xml."
touch "$output_directory/.installed"
