# The cheapest guest: a boot sector. It counts its boots on its own disk, says so on the serial console,
# and then idles until the power button is pressed.
        .code16
        .set SERIAL, 0x3f8
        .set ACPI_STATUS, 0x600
        .set ACPI_ENABLE, 0x602
        .set ACPI_CONTROL, 0x604
        .set POWER_BUTTON, 0x100
        .set POWER_OFF, 0x2000

        xor %ax, %ax
        mov %ax, %ds
        mov %ax, %es
        incb boots

        # The BIOS writes this sector back to the drive that it booted from, which it named in %dl.
        mov $0x0301, %ax
        mov $0x7c00, %bx
        mov $1, %cx
        xor %dh, %dh
        int $0x13

        cld
        mov $message, %si
        mov $(message_end - message), %cx
        mov $SERIAL, %dx
        rep outsb

        mov $ACPI_ENABLE, %dx
        mov $POWER_BUTTON, %ax
        out %ax, %dx
        sti
idle:   hlt                             # The BIOS's timer ends this 18 times a second.
        mov $ACPI_STATUS, %dx
        in %dx, %ax
        test $POWER_BUTTON, %ax
        jz idle
        mov $ACPI_CONTROL, %dx
        mov $POWER_OFF, %ax
        out %ax, %dx
        jmp idle

message: .ascii "idle guest booted, boot "
boots:  .ascii "0\r\n"
message_end:
        .org 510
        .word 0xaa55
