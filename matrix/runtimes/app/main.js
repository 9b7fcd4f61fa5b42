import { Pool } from "effect-connection-pool/pg"
import { observe } from "./checks.js"

const seen = await observe(process.env)
// Neither of these is ended, and neither may keep the process from its exit.
new Pool()
await new Pool({ connectionString: process.env.POSTGRES_URL, idleTimeoutMillis: 50 }).query("SELECT 1")
console.log(JSON.stringify(seen))
