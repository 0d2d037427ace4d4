/* Helpers that the fake DLLs share. Their COM objects are never freed, so references are not counted. */
#include <windows.h>
#include <stdio.h>

static inline ULONG WINAPI uncounted(void *self) { return 1; }
static inline HRESULT WINAPI not_implemented(void *self) { return E_NOTIMPL; }

/* Fill in a COM method table: AddRef and Release do nothing, and each empty slot returns E_NOTIMPL. */
static inline void complete(void *table, size_t size)
{
    void **slots = table;
    slots[1] = slots[2] = uncounted;
    for (size_t i = 0; i < size / sizeof(void *); i++)
        if (!slots[i])
            slots[i] = not_implemented;
}

static inline const char *setting(const char *name, char value[MAX_PATH])
{
    return GetEnvironmentVariableA(name, value, MAX_PATH) ? value : NULL;
}

/* The name of an event that exists once this process has made a buffer on a GPU. */
static inline const char *use_of(UINT64 luid, char name[MAX_PATH])
{
    sprintf(name, "rig-%lu-uses-%llx", GetCurrentProcessId(), luid);
    return name;
}

/* RIG_GPUS names a file that describes the machine's GPUs, fastest first, one to a line:
 *     vendor device luid driver (all hex)  megabytes  software  integrated (-1: DXCore does not say)  name */
struct gpu { UINT vendor, device; UINT64 luid, driver; int megabytes, software, integrated; char name[128]; };
struct machine { int count; struct gpu gpus[8]; };

static inline BOOL read_machine(struct machine *machine)
{
    char path[MAX_PATH];
    FILE *file;

    memset(machine, 0, sizeof(*machine));
    if (!setting("RIG_GPUS", path) || !(file = fopen(path, "r")))
        return FALSE;
    for (struct gpu *gpu = machine->gpus; machine->count < 8; gpu++, machine->count++)
        if (fscanf(file, "%x %x %llx %llx %d %d %d %127[^\n]", &gpu->vendor, &gpu->device, &gpu->luid, &gpu->driver,
                &gpu->megabytes, &gpu->software, &gpu->integrated, gpu->name) != 8)
            break;
    fclose(file);
    return TRUE;
}
