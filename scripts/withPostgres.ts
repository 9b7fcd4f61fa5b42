// Runs a command with a throwaway server in DATABASE_URL.
import { spawnSync } from "node:child_process"
import { startPostgres } from "../test/support/postgres.js"

const [command, ...args] = process.argv.slice(2)
const server = await startPostgres()
const { status } = spawnSync(command!, args, { stdio: "inherit", env: { ...process.env, DATABASE_URL: server.url } })
await server.remove()
process.exitCode = status ?? 1
