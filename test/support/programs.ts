import { execFileSync } from "node:child_process"
import { existsSync, readdirSync } from "node:fs"
import { delimiter, join } from "node:path"

const packages = {
  postgres: "postgresql",
  initdb: "postgresql",
  pg_basebackup: "postgresql",
  pg_dump: "postgresql",
  mariadbd: "mariadb-server",
  "mariadb-install-db": "mariadb-server",
  pgbouncer: "pgbouncer",
  pgpool: "pgpool2",
  openssl: "openssl",
  chromium: "chromium"
}
type Packaged = keyof typeof packages
/** One of those, or any other by its absolute path. */
export type Program = Packaged | `/${string}`

const locate = (program: Packaged) => {
  const root = "/usr/lib/postgresql"
  const versions = existsSync(root) ? readdirSync(root).sort((a, b) => Number(b) - Number(a)) : []
  const folders = [
    ...(process.env.PATH ?? "").split(delimiter),
    ...versions.map((v) => join(root, v, "bin")),
    "/usr/sbin"
  ]
  return folders.map((folder) => join(folder, program)).find(existsSync)
}

export const isRoot = process.getuid?.() === 0

/** Installs the Debian packages of those programs that are missing, or says how to. */
export const install = (programs = Object.keys(packages) as Array<Packaged>) => {
  const missing = [...new Set(programs.filter((program) => !locate(program)).map((program) => packages[program]))]
  if (missing.length === 0) return
  const command = `apt-get update && apt-get install -y --no-install-recommends ${missing.join(" ")}`
  if (!isRoot || !existsSync("/usr/bin/apt-get")) {
    throw new Error(`Missing: ${missing.join(", ")}. On Debian, install them with:\n\n  sudo sh -c '${command}'\n`)
  }
  console.log(`Installing missing Debian packages: ${command}`)
  execFileSync("sh", ["-c", command], { stdio: "inherit", env: { ...process.env, DEBIAN_FRONTEND: "noninteractive" } })
}

export const pathOf = (program: Program) => {
  if (program.startsWith("/")) return program
  install([program as Packaged])
  return locate(program as Packaged)!
}
