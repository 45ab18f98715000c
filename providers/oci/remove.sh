# Terminates this machine as its instance principal, with no need of Python.
# The certificate's key buys a token for a key of our own, and that one signs the request.
set -euo pipefail
metadata={{metadata_url}}
metadata=${metadata:-$SPOT_METADATA_URL}

own() {
  curl -fsS --noproxy '*' --max-time 10 --retry 3 -H 'Authorization: Bearer Oracle' "$metadata/opc/v2/$1"
}
bare() { grep -v -- ----- | tr -d '\r\n'; }

# KEY_ID KEY METHOD URL [BODY]
send() {
  local address=${4#*://} names='date (request-target)' value signature
  local headers=("date: $(LC_ALL=C date -u '+%a, %d %b %Y %T GMT')") options=()
  if [ $# = 5 ]; then
    value=$(printf %s "$5" | openssl dgst -sha256 -binary | openssl base64 -A)
    headers+=("content-length: ${#5}" 'content-type: application/json' "x-content-sha256: $value")
    options+=(--data-binary "$5")
  else
    headers+=("host: ${address%%/*}")
  fi
  local text="${headers[0]}"$'\n'"(request-target): ${3,,} /${address#*/}"
  for value in "${headers[@]:1}"; do names+=" ${value%%:*}" text+=$'\n'$value; done
  for value in "${headers[@]}"; do options+=(-H "$value"); done
  signature=$(printf %s "$text" | openssl dgst -sha256 -sign <(printf '%s\n' "$2") | openssl base64 -A)
  curl -fsS --noproxy '*' --max-time 20 --retry 3 -X "$3" "${options[@]}" "$4" -H \
    "authorization: Signature algorithm=\"rsa-sha256\",headers=\"$names\",keyId=\"$1\",signature=\"$signature\",version=\"1\""
}

id=$(own instance/id)
certificate=$(own identity/cert.pem)
identity=$(own identity/key.pem)
intermediate=$(own identity/intermediate.pem | bare)
tenancy=$(openssl x509 -noout -subject <<<"$certificate" | sed -nE 's/.*opc-(tenant|identity):([a-z0-9._-]+).*/\2/p')
fingerprint=$(openssl x509 -noout -fingerprint -sha1 <<<"$certificate")
session=$(openssl genrsa 2048 2>/dev/null)
public=$(openssl rsa -pubout <<<"$session" 2>/dev/null | bare)
body="{\"certificate\":\"$(bare <<<"$certificate")\",\"publicKey\":\"$public\",\"intermediateCertificates\":[\"$intermediate\"]}"
token=$(send "$tenancy/fed-x509/${fingerprint#*=}" "$identity" POST {{token_url}} "$body" |
  sed -n 's/.*"token" *: *"\([^"]*\)".*/\1/p')
send "ST\$$token" "$session" DELETE {{instances_url}}"/$id?preserveBootVolume=false"
